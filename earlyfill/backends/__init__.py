"""The engines that run a model are behind one small interface."""
