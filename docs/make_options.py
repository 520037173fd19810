"""Prints docs/options.md from the declarations in fastlb/args.py. `make docs` saves it."""

from fastlb import RouterArgs
from fastlb.options import declared

INTRO = """# Options

Each flag is also a field of `RouterArgs` and a keyword of `fastlb.serve()`: the flag's name with underscores, unless
the table names another. Times may be fractions. `make docs` writes this page from `fastlb/args.py`.

| Flag | Default | Meaning |
|---|---|---|"""


def page() -> str:
    rows, defaults = [INTRO], RouterArgs()
    for name, flag, spec in declared(RouterArgs):
        names = f"`--{flag}`" if flag else "no flag"
        if spec.negatable:
            names += f", `--no-{flag}`"
        if flag.replace("-", "_") != name:
            names += f" (`{name}`)"
        default = getattr(defaults, name)
        shown = f"{spec.cli_default}; unset in Python" if spec.cli_default else default or ""
        notes = [spec.help]
        notes += [f"One of {', '.join(f'`{choice}`' for choice in spec.choices)}"] if spec.choices else []
        notes += ["Repeat it for each worker"] if spec.repeated else []
        notes += [f"Also read from `{spec.env}`"] if spec.env else []
        rows.append(f"| {names} | {shown} | {'. '.join(notes)}. |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    print(page(), end="")
