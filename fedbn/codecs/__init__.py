"""Codecs, which encode a model delta as a blob. Each is a `Codec` subclass listed in `registry.CODECS`."""
