"""Choosing which parts of a source are the train, validation and test splits.

If the names are ambiguous, an error asks the user. What is joined or left out is logged.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import TypeAlias

from mlxcluster.data.listing import UNREAD_TABLES, listed
from mlxcluster.data.naming import ROOT, Part, is_split_word, parts_of, stem_of
from mlxcluster.data.source import LONE, SPLITS, SplitSettings
from mlxcluster.errors import InputError
from mlxcluster.paths import works_on_copies
from mlxcluster.text import format_suffix

log = logging.getLogger(__name__)

Choice: TypeAlias = dict[str, list[PurePosixPath]]

DEFAULT_SUBSETS = tuple(map(PurePosixPath, (".", "data", "default", "main")))
# These are seldom data, so they cause a warning rather than an error.
ASIDE_NAMES = ("config.json", "info.json", "meta.json", "metadata.json", "stats.json")


def choose_by_name(
    source: SplitSettings,
    names: Sequence[PurePosixPath],
    suffixes: Collection[str],
    subset: PurePosixPath | None = None,
) -> Choice:
    """Choose the splits among files that have no metadata, by their names."""
    data = [name for name in names if format_suffix(name) in (*suffixes, *UNREAD_TABLES)]
    data = [name for name in data if name.name not in ASIDE_NAMES] or data
    if not data:
        raise InputError(
            f"{source.data} holds no JSONL, JSON, CSV, TSV, Excel or Parquet file"
            + (f" (found: {listed(names)}). Unpack any archive." if names else ". Check --data.")
        )
    parts = parts_of(data)
    if subset is not None and not any(part.subset == subset for part in parts):
        raise _ask_for_subset(source, parts)
    subset = subset or _default_subset(parts)
    named = _find_named(source, parts, subset)
    subset = _subset_of_named(named, parts, subset)
    if subset is None:
        raise _ask_for_subset(source, parts)

    # Files in the folders above the splits' folders may also be part of the data.
    nearby = [part for part in parts if part.subset == subset or part.subset in subset.parents]
    chosen = _complete(source, named, [part for part in nearby if part.subset == subset])
    _refuse_strays(source, _left_out(nearby, chosen))
    choice = _files_of(source, chosen, suffixes)
    warn_of_unread(source, names, choice)
    return choice


def choose_declared(
    source: SplitSettings, parts: Sequence[Part], suffixes: Collection[str]
) -> Choice:
    """Choose among the splits that a card or a saved data set declares."""
    absent = [part.name for part in parts if not part.files]
    parts = [part for part in parts if part.files]
    if not parts:
        raise InputError(
            f"{source.data} has no files of its splits ({listed(absent)}). Fetch them."
        )
    if absent and not works_on_copies():  # A node that joined is sent only what it reads.
        log.warning(f"Splits of {source.data} whose files are missing: {listed(absent)}.")
    named = _find_named(source, parts, ROOT)
    chosen = _complete(source, named, parts, are_declared=True)
    if unused := [part.name for part in parts if _left_out([part], chosen)]:
        log.warning(
            f"Splits of {source.data} that are not read: {listed(unused)}. To read one, name it "
            "with --train-split, --validation-split or --test-split."
        )
    return _files_of(source, chosen, suffixes)


def choose_folders(source: SplitSettings, folders: Sequence[str]) -> dict[str, str]:
    """The split of each folder that is to be read, where every folder is one part."""
    parts = [Part(name, (PurePosixPath(name),)) for name in folders]
    chosen = _complete(source, _find_named(source, parts, ROOT), parts)
    unread = _left_out(parts, chosen)
    _refuse_strays(source, unread)
    warn_of_unread(source, unread, {})
    return {part.name: split for split, group in chosen.items() for part in group}


def warn_of_unread(source: SplitSettings, names: Sequence[PurePosixPath], choice: Choice) -> None:
    read = {file for files in choice.values() for file in files}
    if unread := [name for name in names if name not in read]:
        log.warning(
            f"Files of {source.data} that are not read: {listed(unread)}. If they are data, save "
            "them like the rest, and name them with --train-split or its like."
        )


def _refuse_strays(source: SplitSettings, strays: Sequence[PurePosixPath]) -> None:
    """Refuse files that belong to no split, unless the user has named the splits."""
    if strays and not source.named_splits():
        raise InputError(
            f"{source.data} has data of no clear split: {listed(strays)}. Move it away, or name "
            f"what to read, as in --train-split train, or to join them, train+{strays[0]}."
        )


def _default_subset(parts: Sequence[Part]) -> PurePosixPath | None:
    trainable = {part.subset for part in parts if part.splits == {"train"}}
    subsets = trainable or {part.subset for part in parts}
    if len(subsets) == 1:
        return subsets.pop()
    return next((subset for subset in DEFAULT_SUBSETS if subset in subsets), None)


def _subset_of_named(
    named: Mapping[str, list[Part]], parts: Sequence[Part], default: PurePosixPath | None
) -> PurePosixPath | None:
    """With `--train-split de/train`, the test split is de/test."""
    if not named:
        return default
    subset = next(iter(named.values()))[0].subset
    has_held_out = any(part.subset == subset and part.splits - {"train"} for part in parts)
    return subset if default is None or ("train" in named and has_held_out) else default


def _ask_for_subset(source: SplitSettings, parts: Sequence[Part]) -> InputError:
    subsets = sorted({part.subset for part in parts})
    if subsets == [ROOT]:
        return InputError(f"{source.data} names a config, and there are none. Leave that off.")
    return InputError(
        f"{source.data} has the subsets {listed(subsets)}. Name one: as a folder, or for a hub "
        "data set as OWNER/NAME:SUBSET."
    )


def _find_named(
    source: SplitSettings, parts: Sequence[Part], subset: PurePosixPath | None
) -> dict[str, list[Part]]:
    """The parts that the flags name."""
    named: dict[str, list[Part]] = {}
    taken: dict[PurePosixPath, str] = {}
    for split, typed in source.named_splits().items():
        # A file's own name may have a + in it.
        terms = [typed] if _matches(typed, parts, subset) else typed.split("+")
        named[split] = [x for term in terms for x in _find(source, split, term, parts, subset)]
        for file in (file for part in named[split] for file in part.files):
            if (other := taken.setdefault(file, split)) != split:
                raise InputError(
                    f"--{other}-split and --{split}-split both name {file}. Give each its own."
                )
    return named


def _find(
    source: SplitSettings,
    split: str,
    term: str,
    parts: Sequence[Part],
    subset: PurePosixPath | None,
) -> list[Part]:
    found = _matches(term.strip(), parts, subset)
    if not found:
        known = listed(part.subset / part.name for part in parts)
        raise InputError(f"--{split}-split {term} is not in {source.data}, which has {known}.")
    if "*" in term:  # A pattern does not match what is clearly another split.
        return [part for part in found if split in part.splits or not part.splits] or found
    if len(found) > 1 and term.strip() in (stem_of(part.files[0]) for part in found):
        raise _ask_for_split(source, split, found)
    return found


def _matches(term: str, parts: Sequence[Part], subset: PurePosixPath | None) -> list[Part]:
    """The parts that a term names: by name, or by a path from the subset or from the root."""
    for base in (subset or ROOT, ROOT):
        pattern = str(base / term).replace("[", "[[]")
        found = []
        for part in parts:
            if fnmatchcase(str(part.subset / part.name), pattern):
                found.append(part)
            elif files := tuple(file for file in part.files if _is_called(file, pattern)):
                found.append(Part(part.name, files, part.subset))
        if found and term:
            return found
    return []


def _is_called(file: PurePosixPath, pattern: str) -> bool:
    spellings = file, file.parent / stem_of(file), *file.parents
    return any(fnmatchcase(str(spelling), pattern) for spelling in spellings)


def _complete(
    source: SplitSettings,
    named: Mapping[str, list[Part]],
    parts: Sequence[Part],
    *,
    are_declared: bool = False,
) -> dict[str, list[Part]]:
    """Fill in each split that no flag names, from the parts' names."""
    chosen = dict(named)
    untaken = set(_left_out(parts, named))
    free = [part for part in parts if untaken.issuperset(part.files)]
    for split in (split for split in SPLITS if split not in named):
        candidates = [part for part in free if part.splits == {split}]
        variants = {part.variant for others in chosen.values() for part in others}
        paired = [part for part in candidates if part.variant in variants]
        exact = [part for part in candidates if are_declared and is_split_word(part.name)]
        candidates = paired or exact or candidates
        if len(candidates) > 1:
            raise _ask_for_split(source, split, [x for x in free if split in x.splits])
        if candidates:
            chosen[split] = candidates
    if chosen:
        return {split: chosen[split] for split in SPLITS if split in chosen}
    if len(parts) > 1:
        kind = "split" if are_declared else "file"
        raise InputError(
            f"{source.data} has no train {kind} (found: {listed(map(_label, parts))}). Name one "
            "with --train-split, or join them all with --train-split '*'."
        )
    return {LONE: list(parts)}


def _ask_for_split(source: SplitSettings, split: str, parts: Sequence[Part]) -> InputError:
    first, second = (part.name for part in parts[:2])
    return InputError(
        f"The {split} split of {source.data} is ambiguous: {listed(map(_label, parts))}. Name it, "
        f"as in --{split}-split {first}, or join several, as in {first}+{second}."
    )


def _label(part: Part) -> str:
    is_one_file = len(part.files) == 1 and part.files[0].name.startswith(part.name + ".")
    return part.files[0].name if is_one_file else part.name


def _left_out(parts: Sequence[Part], chosen: Mapping[str, list[Part]]) -> list[PurePosixPath]:
    taken = {file for group in chosen.values() for part in group for file in part.files}
    return [file for part in parts for file in part.files if file not in taken]


def _files_of(
    source: SplitSettings, chosen: Mapping[str, list[Part]], suffixes: Collection[str]
) -> Choice:
    choice = {}
    for split, parts in chosen.items():
        files = list(dict.fromkeys(file for part in parts for file in part.files))
        if unread := [file for file in files if format_suffix(file) not in suffixes]:
            raise InputError(
                f"{source.data} has data in a format that is not read: {listed(unread)}. Save it "
                "as JSONL, CSV, xlsx or Parquet."
            )
        if len(files) > 1:
            role = "" if split == LONE else f" as the {split} split"
            log.info(f"Joining {len(files)} files of {source.data}{role}: {listed(files)}.")
        choice[split] = files
    return choice
