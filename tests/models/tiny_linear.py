LINEAR = {}
