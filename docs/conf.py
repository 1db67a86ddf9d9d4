"""Build with `sphinx-build -W docs docs/_build`."""

project = "dualgp"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_attr_annotations = False  # A shape such as "N *L" would be read as markup.
