BENCHES += bench-dra

.PHONY: bench-dra

bench-dra: test-builds ## Have the real scheduler place 2,000 claims on 100 nodes of 8 cards
	$(GO) test -run '^$$' -bench DRAScheduler -benchtime 1x -timeout 30m ./tests/kube
