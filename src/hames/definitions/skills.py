"""Skills in the Agent Skills format: folders that each hold a SKILL.md, and any files that it refers to."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator, ValidationInfo

from hames.definitions.loading.locations import Malformed
from hames.definitions.loading.sources import Origin, Sources
from hames.errors import DefinitionError

MAIN_FILE = "SKILL.md"
MAX_FILES = 1000
MAX_DESCRIPTION_CHARS = 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"\w[\w-]{0,63}")


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    instructions: str
    files: dict[str, str]  # Its other text files, by their paths inside its folder.


def _read_skills(folder: Any, info: ValidationInfo) -> dict[str, Skill]:
    """A file names the folder relative to itself. In Python it is relative to the working directory."""
    if not isinstance(folder, str | os.PathLike):
        raise ValueError("must be the path of a folder")
    if isinstance(info.context, Origin):
        sources, folder = info.context.sources, info.context.resolve(str(folder))
    else:
        sources, folder = Sources(Path()), Path(folder).absolute().as_posix()
    paths = sources.paths_under(folder)
    if len(paths) > MAX_FILES:
        raise ValueError(f"{folder} holds {len(paths):,} files, and the limit is {MAX_FILES:,}")
    homes = [home for home, name in map(posixpath.split, paths) if name == MAIN_FILE]
    skills: dict[str, Skill] = {}
    for home in (home for home in homes if not any(home.startswith(f"{outer}/") for outer in homes)):
        skill = _read_skill(sources, home, [path for path in paths if path.startswith(f"{home}/")])
        if skills.setdefault(skill.name, skill) is not skill:
            raise ValueError(f"two skills in {folder} are named '{skill.name}'")
    if not skills:
        raise ValueError(f"there is no folder with a {MAIN_FILE} in {folder}")
    return skills


def _read_skill(sources: Sources, home: str, paths: list[str]) -> Skill:
    from hames.definitions.loading.yaml import parse_yaml  # It is slow to import, and few projects have skills.

    path = f"{home}/{MAIN_FILE}"
    try:
        parts = _FRONT_MATTER.match(sources.read(path))
        fields = parts and parse_yaml(parts[1])[0]
    except DefinitionError as error:
        raise ValueError(error.message) from None
    except Malformed as error:
        raise ValueError(f"{path}: its front matter is {error}") from None
    if not (parts and isinstance(fields, dict)):
        raise ValueError(f"{path} must begin with a name and a description, between two lines of ---")
    name, description = fields.get("name"), fields.get("description")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{path} needs a name of at most 64 letters, digits and hyphens")
    if not (isinstance(description, str) and 0 < len(description.strip()) <= MAX_DESCRIPTION_CHARS):
        raise ValueError(f"{path} needs a description of at most {MAX_DESCRIPTION_CHARS:,} characters")
    sources.attached.update(paths)
    files = {}
    for other in paths:
        with suppress(DefinitionError):  # A run's snapshot holds only text, so images and the like are left out.
            files[other.removeprefix(f"{home}/")] = sources.read(other)
    del files[MAIN_FILE]
    return Skill(name, description.strip(), parts[2].strip(), files)


# Users write a folder's path, and the field holds its skills by name.
SkillFolder: TypeAlias = Annotated[dict[str, Skill], PlainValidator(_read_skills, json_schema_input_type=str)]
