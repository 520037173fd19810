"""This package gives fastlb the names of sglang-router, so that programs that import those run unchanged."""

# Trainers choose their routes by this version, so it names the release of sglang-router whose API fastlb serves.
__version__ = "0.3.2+fastlb"
