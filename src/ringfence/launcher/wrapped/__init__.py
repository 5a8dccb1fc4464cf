"""A guest in namespaces that another program makes: the porter outside, the lodger inside."""
