def schedule(*_):
    raise NotImplementedError
