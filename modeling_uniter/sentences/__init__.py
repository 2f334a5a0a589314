"""Tables made without annotators."""
