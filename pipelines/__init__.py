"""The program of each stage, which a runtime starts on Ray as `python -m omnigrpo.pipelines.STAGE`."""
