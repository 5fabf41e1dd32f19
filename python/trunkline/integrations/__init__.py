"""trunkline inside other libraries. Each subpackage imports the library that it serves."""
