"""Attention on cards that have TMA but no wgmma: sm_100 and sm_120."""
