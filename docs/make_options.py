"""Prints docs/options.md from the declarations in fastlb/args.py. `make docs` saves it."""

from fastlb import RouterArgs
from fastlb.options import declared

INTRO = """# Options

Each flag is also a field of `RouterArgs` and a keyword of `fastlb.serve()`: the flag's name with underscores, unless
the table names another. A field with no flag can be set in Python or in the config file. Times may be fractions.
`make docs` writes this page from `fastlb/args.py`.

| Option | Default | Meaning |
|---|---|---|"""
INTERNAL = ("earlier_api_keys", "ignored_flags", "given_flags")  # The parser fills these in.


def page() -> str:
    rows, defaults, ignored, listed = [INTRO], RouterArgs(), [], set()
    for name, flag, spec in declared(RouterArgs):
        if spec.ignored:
            ignored.append(f"`--{flag}`")
        if spec.ignored or name in INTERNAL:
            continue
        names = f"`--{flag}`" if flag else f"`{name}`"
        if spec.negatable:
            names += f", `--no-{flag}`"
        if flag and flag.replace("-", "_") != name:
            names += f" (`{name}`)"
        if spec.env:
            names += f", `${spec.env}`"
        default = getattr(defaults, name)
        shown = f"{spec.cli_default}; unset in Python" if spec.cli_default else default or ""
        notes = [spec.help]
        if spec.choices and spec.choices not in listed:
            notes.append(f"One of {', '.join(f'`{choice}`' for choice in spec.choices)}")
            listed.add(spec.choices)
        notes += ["Repeat it for each worker"] if spec.repeated else []
        rows.append(f"| {names} | {shown} | {'. '.join(notes)}. |")
    return "\n".join([*rows, "", f"These flags of sglang-router have no effect: {', '.join(ignored)}.\n"])


if __name__ == "__main__":
    print(page(), end="")
