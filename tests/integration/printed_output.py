"""Run code and compare each `print` call with its trailing `# prints: <text>` comment."""

import ast
import collections
import inspect
import io
import re
import tokenize
from decimal import Decimal

_MARKER = "# prints:"
_WILDCARD = "..."
# A number that is not part of an identifier, or any other non-whitespace character.
_TOKEN = re.compile(r"(?<![\w.])(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)|(\S)")


def _split_tokens(text):
    return [Decimal(number) if number else character for number, character in _TOKEN.findall(text)]


def _token_matches(actual, expected):
    if isinstance(actual, Decimal) and isinstance(expected, Decimal):
        return abs(actual - expected) <= Decimal("0.5").scaleb(expected.as_tuple().exponent)
    return actual == expected


def output_matches(actual, expected):
    """Compare numbers to the digits in `expected`, and other text exactly except for whitespace.

    `...` in `expected` matches any text.
    """
    tokens, pattern = _split_tokens(actual), []
    for segment in expected.split(_WILDCARD):
        pattern += [_WILDCARD, *_split_tokens(segment)]
    match_lengths = {0}  # Lengths of the prefixes of `tokens` that match the pattern so far.
    for item in pattern[1:]:
        if item == _WILDCARD:
            match_lengths = set(range(min(match_lengths), len(tokens) + 1))
        else:
            match_lengths = {
                n + 1 for n in match_lengths if n < len(tokens) and _token_matches(tokens[n], item)
            }
        if not match_lengths:
            return False
    return len(tokens) in match_lengths


def _parse_expected_outputs(code, filename):
    """Return the expected text of each `print` call, keyed by the call's last line number."""
    comments = {
        token.start[0]: token.string.removeprefix(_MARKER).strip()
        for token in tokenize.generate_tokens(io.StringIO(code).readline)
        if token.type == tokenize.COMMENT and token.string.startswith(_MARKER)
    }
    print_calls = {
        node.end_lineno: ast.unparse(node)
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "print"
    }
    for line_number, call in print_calls.items():
        assert line_number in comments, f"{filename}: {call} has no `{_MARKER} <text>` comment"
    for line_number, text in comments.items():
        assert line_number in print_calls, f"{filename}: `{_MARKER} {text}` follows no print call"
    return comments


def run_and_check_prints(code, filename):
    """Execute `code`, check what it prints, and return its global namespace.

    The outputs of a `print` call that runs several times are concatenated.
    """
    expected_outputs = _parse_expected_outputs(code, filename)
    outputs = collections.defaultdict(io.StringIO)

    def capture_print(*values, **options):
        call_site = inspect.getframeinfo(inspect.currentframe().f_back, context=0)
        print(*values, **options | {"file": outputs[call_site.positions.end_lineno]})

    exec(compile(code, filename, "exec"), namespace := {"print": capture_print})
    for line_number, expected in expected_outputs.items():
        location = f"{filename}: `{code.splitlines()[line_number - 1].strip()}`"
        assert line_number in outputs, f"{location} was not executed"
        actual = outputs[line_number].getvalue()
        assert output_matches(actual, expected), f"{location} printed {actual!r}"
    return namespace
