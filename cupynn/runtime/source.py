"""Writes the few lines of CUDA that specialise a kernel. Only numbers and known names reach them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cupynn.runtime.kernel import constants, literal


def known(name: str, names: Iterable[str]) -> str:
    if name not in names:
        raise ValueError(f"expected one of {', '.join(sorted(names))}, got {name!r}")
    return name


class Source:
    """The text of a kernel's `generated.cuh`."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def include(self, header: str) -> None:
        self.lines.append(f'#include "{header}"')

    def define(self, **values: bool | int | float) -> None:
        self.lines += constants(**values).splitlines()

    def alias(self, **types: str) -> None:
        self.lines += [f"using {name} = {meaning};" for name, meaning in types.items()]

    def fresh_name(self, stem: str) -> str:
        return f"{stem}{len(self.lines)}"

    def number(self, value: float) -> str:
        """A type that carries a real number, since C++17 has no template arguments of that kind."""
        name = self.fresh_name("Value")
        self.lines.append(f"struct {name} {{ static constexpr double VALUE = {literal(float(value))}; }};")
        return name

    def table(self, kind: str, name: str, rows: Iterable[Sequence[bool | int | float]]) -> None:
        entries = "".join(f"    {{{', '.join(map(literal, row))}}},\n" for row in rows)
        self.lines.append(f"CONSTANT {kind} {name}[] = {{\n{entries}}};")

    def template(self, header: str, name: str, *arguments: int | str) -> str:
        """The name of an instance of a template in `header`."""
        self.include(header)
        return f"{name}<{', '.join(each if isinstance(each, str) else literal(each) for each in arguments)}>"

    def settings(self, *members: str, **values: bool | int | float) -> str:
        """Declares a struct of constants and of other `members`, to pass to a template, and returns its name."""
        name, numbers = self.fresh_name("Settings"), [f"static {line}" for line in constants(**values).splitlines()]
        self.lines += [f"struct {name} {{", *[f"    {member}" for member in (*numbers, *members)], "};"]
        return name
