"""Times jaxest beside its peers. Run `python -m bench --help`."""
