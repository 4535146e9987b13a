"""Every use of the interfaces that JAX may change: its interpreters, jaxprs and experiments."""
