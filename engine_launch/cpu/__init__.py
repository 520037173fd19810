"""Stock SGLang on a machine with no GPU."""
