"""The evidence on which a fit gets its status. docs/verdict.md explains the tests."""
