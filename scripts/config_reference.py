"""Print the tables of docs/config.md, from the config Structs."""

from asyncrl.config.reference import reference

for section, described in reference():
    print(f"### `[{section.path}]`\n\n{section.__doc__}\n" if section.path else "### Top level\n")
    print("| setting | default | accepts | meaning |\n|---|---|---|---|")
    for setting in described:
        print(f"| `{setting.name}` | {setting.default} | {setting.accepts} | {setting.meaning} |")
    print()
