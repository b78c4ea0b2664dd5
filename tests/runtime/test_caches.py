"""A process that meets new shapes or constants for ever must not grow for ever."""

import ast
from pathlib import Path

import triton_tiles

ROOT = Path(triton_tiles.__file__).parent


def unbounded_caches():
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            for decorator in map(ast.unparse, getattr(node, "decorator_list", ())):
                is_unbounded = decorator.endswith("cache") or ("lru_cache" in decorator and "None" in decorator)
                if is_unbounded and node.args.args:
                    yield node.name


def test_no_function_with_arguments_has_an_unbounded_cache():
    assert list(unbounded_caches()) == []
