"""SGLang's routes and JSON. Free of I/O."""
