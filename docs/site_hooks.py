"""Adjustments that let the same text read well in the repository, in `help`, and on the site."""

import dataclasses
import inspect
import re

import griffe

import likelihax


def on_page_markdown(markdown, **_):
    """Unescape the pipes in a table's code. Git hosts need the backslash, but Python-Markdown would print it."""

    def unescape_code(row):
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"^\|.*", unescape_code, markdown, flags=re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Mark the doctests in each docstring as code. Markdown would take their prompts for nested quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            doctest = r"^>>> .*(?:\n.+)*"  # up to the next blank line
            obj.docstring.value = re.sub(doctest, "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.MULTILINE)


class ShowConstructors(griffe.Extension):
    """Give each model its signature. Our own decorator makes it a dataclass, which cannot be seen from the source."""

    def on_package(self, *, pkg, **_):
        for name in likelihax.__all__:
            kind = getattr(likelihax, name)
            if not dataclasses.is_dataclass(kind) or kind is likelihax.Fit:  # Users never construct a Fit.
                continue
            parameters = [
                griffe.Parameter(
                    parameter.name,
                    kind=griffe.ParameterKind(parameter.kind.description),
                    default=None if parameter.default is parameter.empty else repr(parameter.default),
                )
                for parameter in inspect.signature(kind.__init__).parameters.values()
            ]
            constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
            pkg[name].final_target.set_member("__init__", constructor)
