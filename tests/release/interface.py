"""The public names and the command, described as JSON."""

import importlib.metadata
import inspect

import click


def parameters(function):
    """Each one's name, kind and default, or None if it has no default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def commands():
    """The flags and the arguments of `tfrio` and of each of its commands."""
    main = importlib.metadata.entry_points(group="console_scripts")["tfrio"].load()
    root = click.Context(main, **main.context_settings)
    found = {"tfrio": main} | {
        name: main.get_command(root, name) for name in main.list_commands(root)
    }
    return {name: _command(command, root) for name, command in found.items()}


def _command(command, root):
    flags, arguments = {}, []
    for parameter in command.get_params(click.Context(command, root)):
        if isinstance(parameter, click.Argument):
            arguments.append(parameter.nargs)
            continue
        default = parameter.default
        for flag in parameter.opts + parameter.secondary_opts:
            flags[flag] = {
                "takes a value": not parameter.is_flag,
                "repeats": parameter.multiple,
                "required": parameter.required,
                "default": default
                if isinstance(default, str | int) and default is not False
                else None,
                "choices": list(getattr(parameter.type, "choices", ())),
            }
    return {"arguments": arguments, "flags": flags}
