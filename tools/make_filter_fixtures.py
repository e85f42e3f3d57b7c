"""Writes what Jinja2 gives for each of its filters and tests to tests/fixtures/jinja2.

Needs only jinja2. Every expression is tried on every input. Where Jinja2 fails, the result is null.
"""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

PATH = Path(__file__).parent.parent / "tests/fixtures/jinja2/filters.json"

INPUTS = [
    "",
    ' it\'s <b>é &amp; "ΣΑΣ"</b>\x1f',
    "one two\r\n\n  a well-known co-op--and unbreakable_words\u2028end\n",
    "(www.a.org/x_(y)), <http://1.2.3.4:80> me@b.io ftp:c a.com.<!-- > -->",
    "A text that is far too long for one line of eighty letters, so pprint cuts it up.\nOk",
    " 1_0 ",
    "0x1F",
    "-2.75",
    "%s and %05.1f",
    0,
    1,
    -15,
    2.5,
    1e-7,
    1234567.891,
    True,
    None,
    [],
    [3, 1, 2, 1],
    ["b", "É", "a", "é", "B"],
    [1e22, None, False, "it's\t\xa0"],
    [[2, "b"], [1, "a"]],
    {"b": 1, "C": 3, "a": 2},
    [{"n": "b", "v": 2}, {"n": "A", "v": 3}, {"n": "a", "v": 1}],
    {"z": ["a list of words"] * 5, "k": None},
]

FILTERS = """
abs; attr('a'); batch(2)|list; batch(linecount=3, fill_with='-')|list; capitalize; center(9)
center(width=12); count; d('-'); default(boolean=true, default_value='-'); dictsort
dictsort(true); dictsort(false, 'value', true); e; escape|escape; filesizeformat
filesizeformat(true); first; float; float(default=-1); e|forceescape; format('a', 2)
groupby('n'); groupby('n', case_sensitive=true)|map(attribute='grouper')|list
groupby('x', '-')|map(attribute='list')|list; indent; indent('> ', true)
indent(width=1, blank=true); int; int(-1, 16); int(base=0); items|list; join; join(', ', 'n')
join(d='-', attribute=1); last; length; list; lower; map('upper')|list
map('indent', width=1, first=true)|list; map(attribute='x', default=0)|list; max; max(true)
max(attribute='v'); min; min(false, 'n'); pprint; list|batch(99)|list|random; reject|list
reject('odd')|list; rejectattr('v', 'gt', 1)|list; replace('', '-', 2); replace(old=1, new='x')
reverse|list; round; round(-1); round(1, 'ceil'); round(method='floor'); safe; select|list
select('in', [1, 'a'])|list; selectattr('n', 'eq', 'a')|list
list|select('none') and 'true'; slice(3)|list; slice(slices=2, fill_with=0)|list; sort; sort(true)
sort(false, true); sort(attribute='n,v'); sort(attribute=0); string; striptags; sum; sum('v', 10)
sum(attribute=0); title; tojson; tojson(true, 1); tojson(separators=(',', ':'), sort_keys=true)
trim; trim(chars=' 1'); truncate(9); truncate(12, true, '~', 0); unique|list; unique(true)|list
unique(attribute='n')|list; upper; urlencode; urlize; urlize(8, true, '_top', 'me', ['ftp:'])
wordcount; wordwrap(8); wordwrap(6, false, '|'); wordwrap(width=7, break_on_hyphens=false)
xmlattr; xmlattr(false)
"""

TESTS = """
boolean; callable; defined; divisibleby 5; eq 1; equalto ''; escaped; even; false; filter; float
ge 1; gt 1; greaterthan 0; in [0, '']; integer; iterable; le 1; lessthan 1; lower; lt 0; mapping
ne 1; none; number; odd; sameas true; sequence; string; test; true; undefined; upper
"""

OTHERS = [
    "x",
    "[x, (x,)]",
    "x.strip()",
    "x.splitlines()",
    "namespace(a=x)|attr('a')",
    "[namespace(a=x) is mapping, range is callable, x|e is escaped]",
    *(f"[x]|select('{name}', 1)|list" for name in ["==", "!=", "<", "<=", ">", ">="]),
]


def entries(table: str) -> list[str]:
    return [entry for line in table.strip().splitlines() for entry in line.split("; ")]


def like_transformers() -> Environment:
    def tojson(
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        return json.dumps(
            value,
            ensure_ascii=ensure_ascii,
            indent=indent,
            separators=separators,
            sort_keys=sort_keys,
        )

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    environment.filters["tojson"] = tojson
    return environment


def result(template: Template, **variables: Any) -> str | None:
    try:
        # Jinja2's `indent` appends to a list before it fails on it.
        return template.render(**deepcopy(variables))
    except Exception:
        return None


def main() -> None:
    environment = like_transformers()
    expressions = [f"x|{call}" for call in entries(FILTERS)]
    expressions += [f"x is {call}" for call in entries(TESTS)] + OTHERS
    for names, marks in [(environment.filters, ["|"]), (environment.tests, ["is ", "'"])]:
        for name in names:
            assert any(mark + name in text for mark in marks for text in expressions), name

    lines = [f'"inputs": {json.dumps(INPUTS)}']
    for expression in expressions:
        source = "{{ " + expression + " }}"
        template = environment.from_string(source)
        # The last result is for an undefined input.
        results = [result(template, x=value) for value in INPUTS] + [result(template)]
        assert any(text is not None for text in results), expression
        lines.append(f"{json.dumps(source)}: {json.dumps(results)}")
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
