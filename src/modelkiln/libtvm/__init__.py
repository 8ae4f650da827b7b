"""TVM's runtime, through its C interface. It imports nothing but the standard library."""
