"""Works out the memory that a model needs, without loading its weights."""
