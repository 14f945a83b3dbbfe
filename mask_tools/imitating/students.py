"""Finds the script whose network learns from a teacher, and joins its flags to those of imitation."""

import argparse
import importlib
import inspect
import os
import sys
from copy import copy
from dataclasses import dataclass, fields, make_dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from tyro.conf import Suppress

from mask_tools.errors import InputError, show_uncaught
from mask_tools.importing import import_file
from mask_tools.runs import args as shared
from mask_tools.runs.command_line import parse_flags

STUDENTS = "ppo_mask, ppo_full_mask, extras.ppo_per_action, extras.ppo_team_mask, or a copy of one of them"

import_once = cache(import_file)  # so that the classes of a student stay the same objects


@dataclass
class ImitationArgs(shared.RunArgs):
    """The base of `Args` for a script that trains another script's network. Its run is stored as that script's."""

    script: ClassVar[Any] = None  # the student's module, once `with_student` has added its flags

    student: str = "ppo_mask"  # the script whose network learns, as a module or a file. Its network's flags apply too
    teacher: str | None = None  # module:function, module:Class, MODULE:RUN_DIR, method:NAME or info:KEY
    demonstrations: str | None = None  # a log in place of a teacher: FILE.npz, or a Minari dataset's id or folder

    @classmethod
    def from_command_line(cls, description: str | None = None) -> Self:
        """Reads the flags, with those of the --student's network added."""
        sys.excepthook = show_uncaught
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--student", default=cls.student)
        own_class: Any = cls
        return parse_flags(joined(own_class, import_student(parser.parse_known_args()[0].student)), description)

    def with_student(self, **student_flags: Any) -> Self:
        """The same flags with the student's added, such as `hidden_sizes`."""
        own_class = type(self).__base__ if self.script else type(self)
        return joined(own_class, import_student(self.student))(**vars(self) | student_flags)

    def __reduce__(self) -> tuple[Any, ...]:
        """The joined class has no name by which a worker process could import it."""
        if not self.script:
            return type(self), (), vars(self)
        return ImitationArgs.with_student, (type(self).__bases__[0](student=self.student),), vars(self)


@cache
def joined(own: Any, script: Any) -> Any:
    """A dataclass with the flags of both. Those that only the student's own training reads are not offered."""
    shared_bases = [base for base in script.Args.__mro__ if base.__module__ == shared.__name__]
    offered = {*script.Args.network_flags, *shared_bases[0].__dataclass_fields__}
    declared = {name for base in own.__mro__ if base not in shared_bases for name in inspect.get_annotations(base)}
    taken = [field for field in fields(script.Args) if field.name not in declared]
    hidden: Any = Suppress
    flags = [(each.name, each.type if each.name in offered else hidden[Any], copy(each)) for each in taken]
    namespace = {"script": script, "algorithm": script.Args.algorithm, "__module__": own.__module__}
    args_class = make_dataclass("Args", flags, bases=(own, script.Args), namespace=namespace)
    args_class.__module__ = own.__module__  # whose file is the run's script
    return args_class


def import_student(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = name.removesuffix(".py").replace("/", ".")
    try:
        is_file = name.endswith(".py") and Path(name).is_file()
        script = import_once(Path(name).resolve()) if is_file else importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:  # the last two for a name that no module could have
        raise InputError(f"cannot import --student {name}: {error}. Give {STUDENTS}") from error
    args, agent = getattr(script, "Args", object), getattr(script, "Agent", None)
    is_ppo = issubclass(args, shared.RunArgs) and hasattr(agent, "get_value") and hasattr(agent, "distribution")
    if not is_ppo or args.takes_games or args.form not in ("masked", "conditional", "items", "team"):  # type: ignore
        raise InputError(f"--student {name} cannot learn from a teacher. Give {STUDENTS}")
    if "memory" in inspect.signature(script.Agent.act).parameters:
        raise InputError(f"--student {name} has a memory, and labels are learned one by one. Give {STUDENTS}")
    return script
