"""A Griffe extension that prepares the docstrings for the API reference. `mkdocs.yml` loads it."""

import re

import griffe

_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
_INTERNAL_ATTRIBUTE = re.compile(r"\n +\w+: Internal: .*")


class DocstringExtension(griffe.Extension):
    """Render doctests as code, and omit the members and attributes marked with "Internal:"."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring is None:
            return
        if obj.docstring.value.startswith("Internal:"):
            obj.docstring = None  # mkdocstrings omits a member that has no docstring.
            return
        text = _INTERNAL_ATTRIBUTE.sub("", obj.docstring.value)
        # Markdown would read the prompt of a doctest as three nested block quotes.
        obj.docstring.value = _DOCTEST.sub(r"```pycon\n\g<0>\n```", text)
