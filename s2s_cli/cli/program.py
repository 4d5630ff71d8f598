"""The program that the user ran: `s2s`, or that of an exported wheel, which has its model built in."""

from dataclasses import dataclass

from ..progress import format_command

EXAMPLE_MODEL = "checkpoints/attn-bilstm"  # the model directory in the examples of --help


@dataclass(frozen=True)
class Program:
    name: str = "s2s"
    model: str | None = None  # the directory of the built-in model

    def expand_arguments(self, arguments: list[str]) -> list[str]:
        """Insert the built-in model, if any, into `arguments`. The command then defaults to `generate`."""
        if self.model is None:
            return arguments
        if arguments[:1] not in (["generate"], ["serve"]):
            arguments = ["generate", *arguments]
        return [arguments[0], self.model, *arguments[1:]]

    def format_command(self, *arguments: str) -> str:
        """Return the shell command that runs this program with `arguments`."""
        return format_command([self.name, *(argument for argument in arguments if argument != self.model)])

    def format_example(self, s2s_example: str) -> str:
        """Adapt `s2s_example` to this program."""
        _, *arguments = s2s_example.split(" ")
        if self.model:
            arguments = [argument for argument in arguments if argument != EXAMPLE_MODEL]
        return " ".join([self.name, *arguments])


S2S = Program()
