"""The kinds of `Operations`: each module declares one, in plain torch. A back end overrides what it does faster."""
