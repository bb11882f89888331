"""The ops, a module or package per family: public function, checks, and choice of kernel."""
