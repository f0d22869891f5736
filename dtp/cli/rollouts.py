demo=collect=evaluate=report=None
