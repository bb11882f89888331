"""The one variant that FlashInfer ships as source. With it, `run` takes the sinks and the scale."""

ATTENTION_SINK = "attention with sinks"

attention_sink_decl = {"fa2": ATTENTION_SINK, "fa3": ATTENTION_SINK}
