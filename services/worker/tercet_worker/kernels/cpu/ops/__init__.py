"""The operations, each a class under `@operation`. Each is compiled and cached by itself, when first used."""
