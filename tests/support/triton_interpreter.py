"""Spares Triton's interpreter two kinds of work that change no result."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    # It checks each integer operation for overflow, and outside its debug mode throws the verdict away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of triton.language at each call within a kernel, though the patches last until the launch ends.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return interpreter._LangPatchScope()
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
