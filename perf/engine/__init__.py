"""One model of an SGLang engine, which fills up as a real one does. The replay and the simulation both run on it."""
