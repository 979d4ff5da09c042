"""`mlxcluster resources detect`."""

from dataclasses import asdict

from mlxcluster import units
from mlxcluster.cli.subcommands import JsonSettings, print_json, run_one_of
from mlxcluster.command import Command, Session
from mlxcluster.jobs import resources


def detect(settings: JsonSettings, session: Session) -> None:
    has = resources.detect(afresh=True)
    if settings.json:
        return print_json(asdict(has))
    cuda = [f"{gpu['name']}, {units.size(gpu['memory_bytes'])}" for gpu in has.cuda]
    frameworks = [f"{name} {version}" for name, version in has.frameworks.items()]
    frameworks += [f"{name} does not import: {why}" for name, why in has.broken.items()]
    session.display.summary(
        {
            "Machine": f"{has.host}, {has.system}",
            "Cores": str(has.cores),
            "Memory": units.size(has.memory_bytes),
            "Metal": "yes" if has.metal else "no",
            "MPS": "yes" if has.mps else "no",
            "CUDA": "\n".join(cuda) or "no",
            "Frameworks": "\n".join(frameworks),
        }
    )


COMMANDS = {
    "detect": Command(
        "Show this machine's cores, memory, GPUs and frameworks.", JsonSettings, detect
    )
}


def run(arguments: list[str]) -> None:
    run_one_of("resources", COMMANDS, arguments)
