"""One request's life: entry, admission, legs, retries and exit."""
