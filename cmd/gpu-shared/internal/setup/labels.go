package setup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/internal/unixhttp"
)

// DockerContainer is an entry of Docker's list of containers.
type DockerContainer struct {
	Names  []string
	Labels map[string]string
}

// DockerContainers asks the node's dockerd for its containers, stopped ones too.
func DockerContainers(ctx context.Context) (all []DockerContainer, err error) {
	d := newDocker(new(Engine), "")
	s, err := d.settings()
	if err != nil {
		return nil, err
	}
	if d.socket(s) == "" {
		return nil, errors.New("dockerd listens only on the network")
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	status, body, err := unixhttp.Do(ctx, d.socket(s), "GET", "/containers/json?all=true", nil)
	if err != nil {
		return nil, err
	}
	if status != unixhttp.OK {
		return nil, fmt.Errorf("dockerd answered %q", status)
	}
	err = json.Unmarshal(body, &all)
	return all, err
}
