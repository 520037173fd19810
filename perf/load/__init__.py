"""Load-tests a running router or SGLang server, and finds the highest rate that it can take."""
