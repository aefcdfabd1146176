"""One module a use case; the only place that joins the parts."""
