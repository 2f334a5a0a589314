"""Small heads on frozen backbones, to tell how much semantics and localization their features hold."""
