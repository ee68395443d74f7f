- id: astjit-check
  name: astjit check
  description: Report code that will not convert, and hazards under paddle.jit.to_static.
  entry: astjit check
  language: python
  types_or: [python, jupyter]
  require_serial: true
