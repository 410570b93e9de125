"""The pipeline that serves every model: constrain, solve, certify, attach derivatives."""
