"""`jaxconv sweep`: a config becomes cases, which are run and recorded."""
