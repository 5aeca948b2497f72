"""The engines, which run collectives: `protocol` says how, and `registry` picks one."""
