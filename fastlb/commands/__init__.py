"""The commands that call a running router, such as `fastlb status`."""
