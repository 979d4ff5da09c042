"""The arguments of `mlxcluster train`: flags over a YAML file over a checkpoint over defaults."""

from dataclasses import dataclass, replace
from importlib.metadata import EntryPoints
from pathlib import Path
from typing import Any

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.train_help import short_help
from mlxcluster.cli.unknown_names import Names, algos
from mlxcluster.cluster.placement import links_from_environment, links_on_resume
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.lm.settings import ChatSettings
from mlxcluster.paths import user_path
from mlxcluster.settings import options, read_yaml
from mlxcluster.settings.schema import flag_of
from mlxcluster.training.application import Application, Plan
from mlxcluster.training.checkpoints import Checkpoint, find_checkpoint
from mlxcluster.training.settings import TrainSettings

PROG = "mlxcluster train"
# These are about the command, not the run, so no file holds them.
OWN_FLAGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--config",): {
        "metavar": "FILE",
        "help": "A YAML file of settings, or a recipe's name. Flags win.",
    },
    ("-r", "--resume-checkpoint"): {
        "metavar": "DIR",
        "help": "Go on from a run folder or a checkpoint, with its settings where none are given.",
    },
    ("--dry-run",): {
        "action": "store_true",
        "help": "Show the plan, with each node's memory and traffic, and train nothing.",
    },
}


@dataclass(frozen=True)
class TrainArguments:
    application: Application
    settings: TrainSettings
    resume: Checkpoint | None
    dry_run: bool
    # The values of --config and --resume-checkpoint, as typed.
    typed: dict[str, str]
    # Settings whose environment variables are ignored, since they would weaken a resume's
    # encryption.
    overruled: list[str]

    def plan(self, today: str | None = None) -> Plan:
        """`today` is the leader's, since ranks may be in other time zones."""
        settings = self.settings
        if today and isinstance(settings, ChatSettings):
            settings = settings.on_day(today)
        return replace(self.application.plan(settings), resume=self.resume)


def parse_train_arguments(arguments: list[str]) -> TrainArguments:
    # The application decides which flags there are, and may itself be named in a file.
    early = _parser(add_help=False)
    for flag in ("--algo", "--model", "--data"):
        early.add_argument(flag)
    early.add_argument("-h", "--help", action="store_true")
    found = vars(early.parse_known_args(arguments)[0])
    resume_path = Path(found["resume_checkpoint"]) if "resume_checkpoint" in found else None
    resume = find_checkpoint(resume_path) if resume_path else None
    points = algos()
    file = _find_config(found["config"], points) if "config" in found else None
    from_file = read_yaml(file) if file else {}
    saved = resume.manifest.settings if resume else {}

    algo = found.get("algo") or from_file.get("algo") or saved.get("algo") or TrainSettings.algo
    chosen = {"algo": str(algo).lower()}
    if chosen["algo"] in (ways := options(TrainSettings)["parallel"].choices):
        meant = saved.get("algo") or _fitting(_loaded(points), from_file | found)
        chosen = {"algo": meant, "parallel": chosen["algo"]}
    if (algo := chosen["algo"]) in ("ipo", "orpo"):
        raise InputError(f"--algo {algo} is --algo dpo --loss {algo} here.")
    if algo not in points.names:
        raise InputError(
            f"--algo must be one of {', '.join(sorted(points.names))}, not {algo!r}."
            + did_you_mean(algo, [*points.names, *ways])
        )
    application: Application = points[algo].load()
    schema = application.settings
    names = Names(algo)
    if "help" in found:
        print(short_help(PROG, names))
        raise SystemExit(0)
    usage = f"{PROG} --algo {algo} [flags]"
    parser = _parser(usage=usage, description=_description(application), add_help=False)
    parser.add_argument("--help-all", action="help", help="Show this. --help shows the usual few.")
    parser.add_settings(schema)
    names.refuse_flags(PROG, parser.parse_known_args(arguments)[1])
    names.check(from_file, str(file))
    flags = {name: raw for name, raw in parser.given(arguments).items() if name in options(schema)}
    names.check(flags, PROG, flag_of)
    variables = links_from_environment()
    layers = [variables, schema.check(from_file, str(file)), schema.check(flags)]
    layers.insert(-1, chosen)
    layers.append({"algo": algo})
    if resume and resume_path:
        inherited = schema.check(saved, str(resume.path)) | {"out": _home(resume, resume_path)}
        if inherited.get("transport") in ("mlx", "torch") and inherited.get("backend") == "auto":
            inherited["backend"] = inherited["transport"]  # That engine had implied the backend.
        layers[:1] = [inherited, variables | links_on_resume(inherited, variables)]
    elif application.first_run and schema.merge(*layers).to_dict().get("data") is None:
        # Not for a task or an environment that brings its own data.
        recipe = application.recipes / f"{application.first_run}.yaml"
        layers.insert(0, schema.check(read_yaml(recipe), str(recipe)))
    settings = schema.merge(*layers)

    for name in ("algo", "optimizer", *application.fixed) if resume else ():
        now = settings.to_dict()[name]
        if now != saved.get(name, now):
            old, new = (_shown(value) for value in (saved[name], now))
            raise InputError(
                f"A resume cannot change {options(schema)[name].flag} from {old} to {new}. "
                "To start a new run from these weights, pass the checkpoint as --model."
            )
    typed: dict[str, str] = {
        name: found[name] for name in ("config", "resume_checkpoint") if name in found
    }
    untyped = sorted(variables.keys() - from_file.keys() - flags.keys())
    overruled = [name for name in untyped if getattr(settings, name) != variables[name]]
    return TrainArguments(application, settings, resume, "dry_run" in found, typed, overruled)


def _loaded(points: EntryPoints) -> dict[str, Application]:
    """Every application. A run that names its own imports no other, and starts sooner."""
    return {point.name: point.load() for point in points}


def _shown(value: Any) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value)
    return "the default" if value in (None, []) else text


def _fitting(applications: dict[str, Application], given: dict[str, Any]) -> str:
    model, data = (str(given[key]) if given.get(key) else None for key in ("model", "data"))
    fitting = (name for name, app in applications.items() if app.fits and app.fits(model, data))
    return next(fitting, "pretrain")


def _parser(**details: Any) -> Parser:
    parser = Parser(PROG, **details)
    for names, flag in OWN_FLAGS.items():
        parser.add_argument(*names, **flag)
    return parser


def _recipes(application: Application) -> dict[str, Path]:
    return {path.stem: path for path in sorted(application.recipes.glob("*.yaml"))}


def _description(application: Application) -> str:
    return f"Train a model. Recipes for --config: {', '.join(_recipes(application))}."


def _find_config(name: str, points: EntryPoints) -> Path:
    if (path := user_path(name)).exists():
        return path
    recipes = {k: path for app in _loaded(points).values() for k, path in _recipes(app).items()}
    if (stem := name.lower().removesuffix(".yaml")) in recipes:
        return recipes[stem]
    raise InputError(
        f"--config {name} is neither a file nor a recipe ({', '.join(recipes)})."
        + did_you_mean(stem, recipes)
    )


def _home(resume: Checkpoint, typed: Path) -> str | None:
    """A resume's default --out: its own run folder, spelled as the user typed it, if they did."""
    spellings = (path for path in (typed, typed.parent) if path.resolve() == resume.run)
    return str(next(spellings, resume.run)) if resume.run else None
