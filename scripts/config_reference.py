"""Print the tables of docs/config.md, from the config Structs."""

import msgspec

from asyncrl import Config
from asyncrl.config.section import EnvName, is_section, settings
from asyncrl.config.wording import allowed_values, field_docs


def print_table(section):
    print(f"### `[{section.path}]`\n\n{section.__doc__}\n" if section.path else "### Top level\n")
    print("| setting | default | accepts | meaning |\n|---|---|---|---|")
    docs = field_docs(section)
    for field in settings(section):
        if not is_section(field.type):
            plain = field.default not in (None, msgspec.NODEFAULT)
            default = f"`{msgspec.json.encode(field.default).decode()}`" if plain else ""
            accepts = "an env" if field.type in (EnvName, EnvName | None) else allowed_values(field.type)
            print(f"| `{field.name}` | {default} | {accepts} | {docs[field.name]} |")
    for field in settings(section):
        if is_section(field.type):
            print()
            print_table(field.type)


if __name__ == "__main__":
    print_table(Config)
