"""All that one router stores or tells another, and so what other releases must read: see docs/state.md."""
