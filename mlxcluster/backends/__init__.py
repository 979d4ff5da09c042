"""All that names a framework. Each package is imported by name, when a rank asks for it."""
