# The release that today's code must stay compatible with. Its source comes from git's history.
RELEASED := 6d730adcf0d28a434e81a7a1841ecb3ce0607543

TEST_BUILDS += build/released/.built

# Without that commit nothing is built, and the tests that need it say what to do.
build/released/.built: tests/upgrade/build.mk
	@rm -rf $(@D) && mkdir -p $(@D)
	if git cat-file -e $(RELEASED) 2>/dev/null; then \
		git archive $(RELEASED) | tar -x -C $(@D) && \
		$(MAKE) -C $(@D) VERSION=released installed build/bin/gpu-shared-kubelet && touch $@; \
	fi
