package store

import "gpu-shared.io/gpu-shared/limiter/client"

// ended is the state of a share that has left the store.
const ended client.State = "ended"

// moves gives the states that a share may go to from each state. A move to the
// same state changes the record: another container is bound, or a cap is set.
// docs/architecture.md draws this table.
var moves = map[client.State][]client.State{
	client.StatePreparing:  {client.StateBooked, client.StateRunning, ended},
	client.StateBooked:     {client.StateRunning, ended},
	client.StateRunning:    {client.StateRunning, client.StateParking, client.StateDraining},
	client.StateParking:    {client.StateParking, client.StateParked, client.StateWaking, client.StateDraining},
	client.StateParked:     {client.StateParked, client.StateWaking, client.StateDraining},
	client.StateWaking:     {client.StateWaking, client.StateRunning, client.StateDraining},
	client.StateDraining:   {client.StateDraining, client.StateRestarting, ended},
	client.StateRestarting: {ended},
}
